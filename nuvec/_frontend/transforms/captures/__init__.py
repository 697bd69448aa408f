"""What a traced function can read besides its arguments, and the checks that it has not changed."""
