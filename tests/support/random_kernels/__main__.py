from support.random_kernels.command import main

main()
