from statelab.launch.cli import main

main()
