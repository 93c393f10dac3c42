"""The sources that rearrange or combine the rows of other plans."""
