"""Write results in other programs' formats."""
