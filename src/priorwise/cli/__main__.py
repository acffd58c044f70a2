from priorwise.cli import main

main()
