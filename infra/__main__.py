from dynorig.program import main

main()
