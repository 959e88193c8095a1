"""Paper A's segmenters, which use no neural network: MRGC, SRCD and OTGR."""
