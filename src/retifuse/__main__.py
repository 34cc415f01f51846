from retifuse.cli.main import main

main()
