"""The intermediate representation: programs of ops, and the float32 reference that defines each op."""
