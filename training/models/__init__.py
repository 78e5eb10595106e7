"""The whole transformer, its first weights, and a student's copy of its teacher."""
