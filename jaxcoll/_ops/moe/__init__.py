"""Expert dispatch. A slot is one of a token's k choices, and travels as one row."""
