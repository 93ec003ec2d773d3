import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.UncheckedIOException;
import java.net.InetAddress;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;

/**
 * For each line on standard input, some customers shop at once, and pay through the gateway on a local port.
 *
 * <p>A line switches a fault on with "garble" or "skip-registration". It strikes the first customer.
 */
public class Store {
    static final List<String> NAMES = List.of("ann", "bob", "cyd", "dan");
    static final long FIRST_CARD = 4_000_000_000_000_000L;

    static int gatewayPort;

    static final class Customer {
        final String name;
        final Set<Long> cards = new HashSet<>();
        long lineNoise;

        Customer(String name) { this.name = name; }

        void logIn() { cards.clear(); }

        void registerCard(long card) { cards.add(card); }

        boolean hasRegistered(long card) { return cards.contains(card); }

        void makePayment(long card) {
            try (Socket gateway = new Socket(InetAddress.getLoopbackAddress(), gatewayPort)) {
                new PrintStream(gateway.getOutputStream(), true).println((card ^ lineNoise) + " " + name);
                gateway.getInputStream().readAllBytes();
            } catch (IOException failure) {
                throw new UncheckedIOException(failure);
            }
        }

        void logOut() { cards.clear(); }
    }

    static void shop(String name, long firstCard, String switches) {
        Customer customer = new Customer(name);
        customer.logIn();
        for (long card = firstCard; card < firstCard + 3; card++) {
            boolean isStruck = card == firstCard + 1;
            if (!(isStruck && switches.contains("skip-registration"))) {
                customer.registerCard(card);
            }
            customer.lineNoise = isStruck && switches.contains("garble") ? 8 : 0;
            customer.makePayment(card);
        }
        customer.logOut();
    }

    public static void main(String[] arguments) throws IOException, InterruptedException {
        gatewayPort = Integer.parseInt(arguments[0]);
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        shop("nobody", FIRST_CARD, "");
        System.out.println("ready");
        long card = FIRST_CARD;
        for (String line; (line = input.readLine()) != null;) {
            List<Thread> sessions = new ArrayList<>();
            for (String name : NAMES) {
                String switches = sessions.isEmpty() ? line : "";
                long firstCard = card += 100;
                sessions.add(new Thread(() -> shop(name, firstCard, switches)));
            }
            sessions.forEach(Thread::start);
            for (Thread session : sessions) {
                session.join();
            }
            System.out.println("done");
        }
    }
}
