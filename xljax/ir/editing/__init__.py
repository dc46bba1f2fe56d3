"""The kit for changing a program: the verbs, the journal that undoes them, and copies of graphs."""
