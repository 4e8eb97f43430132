"""A client of TORCS, the racing simulator, through the protocol of its SCR championship."""
