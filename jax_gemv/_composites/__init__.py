"""Operations that are made of several products, and that a kernel may do at once."""
