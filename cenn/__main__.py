from cenn.cli import main

main()
