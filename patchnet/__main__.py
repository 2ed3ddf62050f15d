from patchnet.cli import main

raise SystemExit(main())
