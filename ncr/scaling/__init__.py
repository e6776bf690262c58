"""Growth laws in depth: families, estimators and forecasts, in NumPy and SciPy.

After Eastwood, "Can the way gains combine predict how recursive systems scale?",
doi:10.17605/OSF.IO/Y7QGD. R is depth, r = R − 1 the added passes, and U the value.
"""
