from caffelike.cli.main import main

main()
