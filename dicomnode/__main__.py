from dicomnode.cli.main import main

main()
