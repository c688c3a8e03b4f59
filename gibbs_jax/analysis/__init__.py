"""Proofs about graphs: signs, polynomial degree, and which elements depend on which."""
