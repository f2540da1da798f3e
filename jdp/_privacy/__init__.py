"""Plans, clipping, mechanisms and accounting: the code that the guarantee rests on."""
