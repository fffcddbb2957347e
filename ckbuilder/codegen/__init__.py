"""Writes views, formulas and sizes out as C++. All logic stays in `kernel_src`; this only binds it to one call."""
