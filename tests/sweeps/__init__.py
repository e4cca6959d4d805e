"""Compares our loads of many tiny models, bit for bit, with their frameworks' own."""
