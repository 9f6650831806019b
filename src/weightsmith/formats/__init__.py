"""What an artifact can be: each format writes its files and checks them."""
