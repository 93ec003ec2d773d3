/** Every kind of value, as an argument and at the end of a path. */
final class Target {
    enum Status {
        OPEN,
        CLOSED {}
    }

    static class Owner {
        private static long count = 12;
        private final String name = "ann";
        private final Integer age = 41;
        private final short[] marks = {3, -4};
        private final Object[] things = {"tea", 2.5f};
        private final Owner friend = null;
    }

    static class Card {
        private final Owner owner = new Owner();
        private final int number = 7;
    }

    static class Gold extends Card {
        private final int number = 8;
        private final boolean isGold = true;
    }

    private final Card card = new Gold();

    private Target() {}

    static void numbers(boolean z, byte b, char c, short s, int i, long j, float f, double d) {
        Case.say("numbers", z, b, (int)c, s, i, j, f, d);
    }

    static void text(String text) { Case.say("text", text); }

    static void anything(Object value) { Case.say("anything", value); }

    static void boxes(Long big, Boolean flag, Status status) {
        Case.say("boxes", big, flag, status, status == Status.OPEN);
    }

    static void filtered(String name, int amount) {
        if (name != null && name.startsWith("a") && amount > 10) {
            Case.say("filtered", name + ":" + 2 * amount);
        }
    }

    static void same(Object first, Object second) { Case.say("same", first == second); }

    static void many(String a, int b, String c, long d, String e, double f, String g, int h, String... rest) {
        Case.say("many", a, b, c, d, e, f, g, h, rest.length, rest[1]);
    }

    void paths(Card given) { Case.say("paths ann 41 -4 2 tea\n2.5 null 7 true 12"); }

    static void calls() {
        numbers(true, (byte)-3, 'é', (short)-300, Integer.MIN_VALUE, Long.MIN_VALUE, 0.5f, -2.25);
        for (String text :
             new String[] {"", "plain", "é𝄞", null, new String(new char[9000]).replace('\0', 'x')}) {
            text(text);
        }
        for (Object value :
             new Object[] {"word", 3, 4L, (byte)5, (short)6, 1.5, false, Status.CLOSED, null}) {
            anything(value);
        }
        boxes(1L << 40, false, Status.OPEN);
        boxes(-1L, true, Status.CLOSED);
        filtered("ann", 11);
        filtered("ann", 10);
        filtered("bob", 11);
        filtered(null, 11);
        Object one = new Object();
        same(one, one);
        same(one, new Object());
        same(new String("equal"), new String("equal"));
        many("a", 2, "c", 4, "e", 6.5, "g", 8, "i", "j");
        new Target().paths(new Gold());
    }
}
