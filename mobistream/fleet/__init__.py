"""A fleet's signed roster: who is in it, under which name, and who may use what."""
