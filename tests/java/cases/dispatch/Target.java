import java.lang.reflect.Proxy;

/** One event for each call in the source, however it reaches the method. */
final class Target {
    interface Payer {
        void pay(int cents);

        default void refund(int cents) {}
    }

    static class Account implements Payer {
        private final int branch = 1;

        @Override
        public void pay(int cents) {}

        public void pay(String voucher) {}

        static void audit(int year) {}
    }

    /** The compiler gives it a bridge to `pay`, since it is public and its parent is not. */
    public static class Open extends Account {}

    static class Savings extends Open {
        private final int branch = 2;

        /** Neither this nor the next overrides anything. */
        static void audit(int year) {}

        void refund(long cents) {}

        @Override
        public void pay(int cents) {
            super.pay(cents);
            Case.say("pay", cents + 1);
            new Account().pay(cents + 1);
        }

        void payQuietly(int cents) { super.pay(cents); }
    }

    /** It is no payer, but a subclass is one by its method. */
    static class Stranger {
        public void pay(int cents) {}
    }

    static class Adopted extends Stranger implements Payer {}

    static class Money implements Comparable<Money> {
        private final int cents;

        Money(int cents) { this.cents = cents; }

        @Override
        public int compareTo(Money other) {
            return cents - other.cents;
        }
    }

    static class Tree {
        private void walk(int depth) {
            Case.say("walk", depth);
            if (depth > 0) {
                walk(depth - 1);
            }
        }
    }

    private Target() {}

    static void pay(Payer payer, int cents) {
        Case.say("pay", cents);
        payer.pay(cents);
    }

    static void calls() {
        pay(new Account(), 1);
        pay(new Open(), 2);
        pay(new Savings(), 3);
        Case.say("pay 5");
        new Savings().payQuietly(5);
        new Stranger().pay(6);
        pay(new Adopted(), 7);
        new Stranger().pay(8);
        pay((Payer)Proxy.newProxyInstance(Target.class.getClassLoader(), new Class<?>[] {Payer.class},
                                          (proxy, method, arguments) -> null),
            9);
        Case.say("refund 10 2");
        new Savings().refund(10);
        new Savings().refund(11L);
        Savings.audit(2026);
        Payer real = new Account();
        pay(real::pay, 12);
        Case.say("voucher tea");
        new Open().pay("tea");
        Case.say("audit 2027");
        Open.audit(2027);

        Comparable<Money> throughBridge = new Money(11);
        Case.say("compare 11 12");
        throughBridge.compareTo(new Money(12));
        Case.say("compare 13 14");
        new Money(13).compareTo(new Money(14));
        new Tree().walk(2);
    }
}
