"""Does a more incoherent wiring give a more accurate model?"""
