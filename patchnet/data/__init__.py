"""The images of a fit, from any DataModule, and the plan that says what each is used for."""
