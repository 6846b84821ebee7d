"""The checks behind `kvrelay doctor`."""
