"""Ties a seed's files to what computed them."""
