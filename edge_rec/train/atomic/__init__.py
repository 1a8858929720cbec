"""Training a model with one token an item, in two stages that fold into a plain Llama."""
