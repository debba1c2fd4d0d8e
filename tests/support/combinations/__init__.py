"""What tests/loader/test_combinations.py draws its cases from, and judges their batches by."""
