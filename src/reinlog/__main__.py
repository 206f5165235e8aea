from reinlog.cli import main

main()
