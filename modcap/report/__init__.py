"""What is made for people to read: a run's HTML report, its figures and its model card."""
