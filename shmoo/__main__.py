from shmoo.cli import main

main()
