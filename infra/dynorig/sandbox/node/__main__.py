from dynorig.sandbox.node.main import main

main()
