"""The compiled executor: many small problems on one data set, solved without Python between them."""
