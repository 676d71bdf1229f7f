from cpuwarden.cli.main import main

main()
