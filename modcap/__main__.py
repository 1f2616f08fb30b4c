from modcap.cli import main

main()
