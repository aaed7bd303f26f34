"""Lightning's callbacks and its Tuner under our strategies."""
