"""The methods of the two papers, on blocks and on 40 um patches, and their experiments."""
