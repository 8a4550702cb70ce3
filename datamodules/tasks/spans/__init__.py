"""T5's span corruption."""
