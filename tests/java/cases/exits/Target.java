import java.io.IOException;

/** Returns, exceptions and constructors, among every kind of jump. */
final class Target {
    static class Card {
        private final long number;

        Card(long number, String label) { this.number = number; }

        Card(long number) {
            this(number, number > 5 ? new Card(number - 5).toString() : "small");
            number = 0;
        }
    }

    static class Gold extends Card {
        Gold() { super(3); }
    }

    private int level;

    private Target() {}

    long choose(int way, String label) {
        label = "changed";
        switch (way++) {
        case 0:
            return 10;
        case 1:
            level++;
            return 11;
        case 2:
            break;
        default:
            switch (way) {
            case 100:
                return 12;
            case 100000:
                return 13;
            default:
            }
        }
        for (int round = 0; round < way; round++) {
            synchronized (this) {
                try {
                    if (round == 2) {
                        return 14;
                    }
                } finally {
                    level += 10;
                }
            }
        }
        return 15;
    }

    static void risky(int way) throws IOException {
        try {
            if (way == 0) {
                throw new IllegalStateException("caught inside");
            }
        } catch (IllegalStateException caught) {
            return;
        }
        if (way-- == 1) {
            throw new java.io.EOFException("end");
        }
        throw new IllegalArgumentException("bad");
    }

    static double halve(float number, int times) {
        return times == 0 ? number : halve(number / 2, times - 1);
    }

    static void calls() {
        Target target = new Target();
        for (int way : new int[] {0, 1, 2, 99, 99999, -1}) {
            long result = target.choose(way, "given");
            Case.say("chose", way, "given", result, target.level);
        }
        for (int way = 0; way < 3; way++) {
            try {
                risky(way);
                Case.say("survived", way);
            } catch (IOException failure) {
                Case.say("threw", way, failure.getMessage());
                Case.say("could not read");
            } catch (RuntimeException failure) {
                Case.say("threw", way, failure.getMessage());
            }
        }
        Case.say("halved 1.5 1.5\nhalved 3 1.5");
        halve(3, 1);
        Case.say("making 7\nmaking 2\nmade 2 2\nmade 7 7\nmaking 3\nmade 3 3");
        new Card(7);
        new Gold();
    }
}
