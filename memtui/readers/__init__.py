"""Files to profiles. `loading.load` is the way in; `registry` lists the formats."""
