from unpooled.cli.app import main

main()
