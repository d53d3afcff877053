from gpunode.cli.main import main

main()
