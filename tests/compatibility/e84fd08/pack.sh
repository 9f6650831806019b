cat labels.txt "$1" > "$2"
