from wdcp.cli import main

main()
