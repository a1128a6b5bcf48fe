from gradloom.cli import main

main()
