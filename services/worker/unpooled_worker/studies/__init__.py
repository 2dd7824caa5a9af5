"""A party's side of a study."""
