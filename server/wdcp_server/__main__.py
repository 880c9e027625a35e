from wdcp_server.main import main

main()
