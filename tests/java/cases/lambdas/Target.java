import java.util.function.BiFunction;

/** Lambdas and method references have no class that can be changed. */
final class Target {
    interface Pricer {
        Object price(String item, long count);
    }

    static class Shop {
        String quote(String item, long count) { return "shop"; }
    }

    static class Outlet extends Shop {
        @Override
        String quote(String item, long count) {
            return "outlet" + super.quote(item, count);
        }
    }

    static class Order {
        Order(String item, long count) {}

        @Override
        public String toString() {
            return "order";
        }
    }

    private int base = 1;

    private Target() {}

    static int list(String item, Long count) { return 4; }

    static void price(Pricer pricer, String item, long count) {
        Case.say("price", item, count);
        Object result = pricer.price(item, count);
        Case.say("priced", item, result);
    }

    Pricer capturing(double rate) { return (item, count) -> base + (int)(rate * count); }

    static void calls() {
        price((item, count) -> item + count, "tea", 1);
        price(new Target().capturing(1.5), "jam", 2);
        price(Target::list, "ham", 3);
        list("direct", 0L);
        price(new Shop()::quote, "oil", 4);
        Shop outlet = new Outlet();
        price(outlet::quote, "rye", 5);
        price(new Outlet()::quote, "nut", 5);
        outlet.quote("direct", 0);
        price(Order::new, "new", 6);
        new Order("direct", 0);
        BiFunction<String, Long, Object> inner = (item, count) -> "inner";
        price(inner::apply, "fig", 7);
        inner.apply("direct", 0L);
        price((item, count) -> inner.apply(item, count), "yam", 8);
    }
}
