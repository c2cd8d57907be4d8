"""What the tables of this suite share."""

PAIR = {"singapore": ["sg1", "sg2"]}
