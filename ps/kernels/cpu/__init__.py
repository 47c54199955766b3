"""The default backend: numba loops around vector code that is generated for each rule and width."""
