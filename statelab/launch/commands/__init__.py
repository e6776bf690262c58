"""Commands that analyse users' own files. Each imports what it needs only when it runs."""
